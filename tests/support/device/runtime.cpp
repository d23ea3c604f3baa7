// Streams, events and memory. Work runs at once, on the host. Vector clocks track what a real device would have ordered.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

using namespace c10;

namespace {
constexpr int kDevices = 4, kStreams = 64;
// For each stream, how much of its work comes before. The last entry is set behind work that never ends.
using Clock = std::array<int64_t, kStreams + 1>;

struct Block {
  size_t nbytes;
  int device, stream;
  // (start, stop, writes, stream) -> when
  std::map<std::tuple<size_t, size_t, bool, int>, int64_t> accesses;
  std::array<bool, kStreams> recorded{};
};
struct Copy {
  at::Tensor target, values;
  int stream;
  int64_t when;
};
struct State {
  std::recursive_mutex mutex;
  Clock host{}, streams[kStreams]{};
  // For the pool of each stream, other streams' work on memory that went back to it.
  Clock freed[kStreams]{};
  std::map<const void*, Block> blocks;
  std::map<const char*, size_t> pinned;
  std::vector<Copy> copies;
  int64_t allocated[kDevices]{}, peak[kDevices]{};
  int device_of[kStreams] = {0, 1, 2, 3}, made = 0;
  void (*report)(const char* kind, const char* text) = nullptr;
}& state = *new State;  // never destroyed: tensors are freed until the process ends
thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[kDevices]{};
thread_local bool is_hardware = false;

#define LOCKED std::lock_guard lock(state.mutex)

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }
Stream current(Device device) {
  return Stream(Stream::UNSAFE, Device(kSimulated, index_of(device)), current_streams[index_of(device)]);
}
int slot(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }

void join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

Clock& enqueue(int stream) {
  join(state.streams[stream], state.host);
  ++state.streams[stream][stream];
  return state.streams[stream];
}

void deliver(const Clock& known) {
  std::vector<Copy> due;
  {
    LOCKED;
    auto first = std::stable_partition(
        state.copies.begin(), state.copies.end(), [&](auto& copy) { return known[copy.stream] < copy.when; });
    due.assign(first, state.copies.end());
    state.copies.erase(first, state.copies.end());
  }
  for (auto& copy : due) memcpy(copy.target.data_ptr(), copy.values.data_ptr(), copy.values.nbytes());
}

void host_waits(Clock clock, const std::string& why) {
  if (is_hardware) return;
  state.report(clock[kStreams] ? "hang" : "wait", why.c_str());
  {
    LOCKED;
    join(state.host, clock);
    clock = state.host;
  }
  deliver(clock);
}

// As CUDA's caching allocator: freed memory goes back to the pool of the stream that allocated it, at once.
struct DeviceMemory : DeviceAllocator {
  DataPtr allocate(size_t nbytes) override {
    Device device(kSimulated, current_device);
    if (!nbytes) return {nullptr, nullptr, &release, device};
    void* memory = memset(aligned_alloc(64, (nbytes + 63) / 64 * 64), 0xff, nbytes);  // NaN until it is written
    LOCKED;
    int own = slot(current(device));
    auto& block = state.blocks[memory] = Block{nbytes, current_device, own};
    block.accesses[{0, nbytes, true, own}] = state.streams[own][own];
    for (int other = 0; other < kStreams; ++other)
      if (state.freed[own][other] > state.streams[own][other])
        block.accesses[{0, nbytes, true, other}] = state.freed[own][other];
    state.peak[current_device] = std::max(state.peak[current_device], state.allocated[current_device] += nbytes);
    return {memory, memory, &release, device};
  }
  static void release(void* memory) {
    LOCKED;
    if (auto node = state.blocks.extract(memory)) {
      auto& block = node.mapped();
      for (auto& [access, when] : block.accesses)
        if (int user = std::get<3>(access); !block.recorded[user])
          state.freed[block.stream][user] = std::max(state.freed[block.stream][user], when);
      state.allocated[block.device] -= block.nbytes;
    }
    free(memory);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override { memcpy(target, source, nbytes); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr& memory, Stream stream) override { record_stream(memory, stream); }
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = state.allocated[device];
    stats.allocated_bytes[0].peak = state.peak[device];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { state.peak[device] = state.allocated[device]; }
} device_memory;

struct PinnedMemory : Allocator {
  DataPtr allocate(size_t nbytes) override {
    auto memory = static_cast<char*>(aligned_alloc(64, nbytes / 64 * 64 + 64));
    LOCKED;
    state.pinned[memory] = nbytes + 1;
    return {memory, memory, &release, Device(DeviceType::CPU)};
  }
  static void release(void* memory) {
    LOCKED;
    state.pinned.erase(static_cast<char*>(memory));
    free(memory);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override { memcpy(target, source, nbytes); }
} pinned_memory;

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kSimulated; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kSimulated, current_device}; }
  Device exchangeDevice(Device device) const override {
    return {kSimulated, std::exchange(current_device, index_of(device))};
  }
  void setDevice(Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { exchangeDevice(device); }

  Stream getStream(Device device) const noexcept override { return current(device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, current(device).device()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    LOCKED;
    int id = kDevices + state.made++ % (kStreams - kDevices);
    state.device_of[id] = index_of(device);
    return Stream(Stream::UNSAFE, current(device).device(), id);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void recordDataPtrOnStream(const DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    LOCKED;
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = enqueue(slot(stream));
  }
  void block(void* event, const Stream& stream) const override {
    LOCKED;
    if (event) join(state.streams[slot(stream)], *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  // The device is as far behind as it can be: nothing has ended until the host has waited for it.
  static bool has_ended(const Clock& clock) {
    return std::equal(clock.begin(), clock.end(), state.host.begin(), std::less_equal<>());
  }
  bool queryEvent(void* event) const override { return !event || has_ended(*static_cast<Clock*>(event)); }
  bool queryStream(const Stream& stream) const override { return has_ended(state.streams[slot(stream)]); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(*static_cast<Clock*>(event), "Event.synchronize");
  }
  void synchronizeStream(const Stream& stream) const override {
    host_waits(state.streams[slot(stream)], "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex device) const override {
    Clock all{};
    for (int stream = 0; stream < kStreams; ++stream)
      if (state.device_of[stream] == index_of({kSimulated, device})) join(all, state.streams[stream]);
    host_waits(all, "synchronize");
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t nbytes) const override { resize_storage(storage, nbytes); }
};
}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

extern "C" void start(decltype(State::report) report) {
  state.report = report;
  SetAllocator(kSimulated, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// The process group stands in for hardware, so its own copies through the host are no waits of the host.
extern "C" void act_as_hardware(bool on) { is_hardware = on; }

extern "C" void stall_current_stream() { state.streams[slot(current(kSimulated))][kStreams] = 1; }

Allocator* device_allocator() { return &device_memory; }

void resize_storage(const Storage& storage, size_t nbytes) {
  auto before = std::exchange(current_device, storage.device().index());
  auto memory = device_memory.allocate(nbytes);
  current_device = before;
  if (nbytes && storage.nbytes()) memcpy(memory.get(), storage.data(), std::min(nbytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(nbytes);
}

void use(const at::Tensor& tensor, bool writes) {
  if (!tensor.numel()) return;
  size_t start = tensor.storage_offset() * tensor.itemsize(), stop = start + tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) stop += (tensor.size(dim) - 1) * tensor.stride(dim) * tensor.itemsize();
  TORCH_CHECK(stop <= tensor.storage().nbytes(), "An illegal memory access: the tensor's storage was freed.");
  std::string race;
  {
    LOCKED;
    int stream = slot(current(tensor.device()));
    auto& clock = enqueue(stream);
    auto& accesses = state.blocks.at(tensor.storage().data()).accesses;
    for (auto& [access, when] : accesses)
      if (auto [from, to, wrote, other] = access; from < stop && start < to && (wrote || writes) && clock[other] < when)
        race = str(writes ? "a write" : "a read", " on stream ", stream, " may overtake work on stream ", other);
    accesses[{start, stop, writes, stream}] = clock[stream];
  }
  if (!race.empty()) state.report("race", race.c_str());
}

void record_stream(const DataPtr& memory, Stream stream) {
  LOCKED;
  if (memory) state.blocks.at(memory.get()).recorded[slot(stream)] = true;
}

void wait_for(Device device, const std::string& why) { host_waits(state.streams[slot(current(device))], why); }

void order(Device first, Device second) {
  LOCKED;
  join(state.streams[slot(current(second))], state.streams[slot(current(first))]);
}

bool is_pinned(const void* address) {
  LOCKED;
  auto found = state.pinned.upper_bound(static_cast<const char*>(address));
  return found != state.pinned.begin() && (--found, address < found->first + found->second);
}

void hold_back(const at::Tensor& pinned, Device source) {
  Copy copy{pinned.tensor_data(), pinned.clone(), slot(current(source))};
  memset(pinned.data_ptr(), 0xff, pinned.nbytes());
  LOCKED;
  copy.when = state.streams[copy.stream][copy.stream];
  state.copies.push_back(copy);
}

void deliver_copies_known_to(Device device) { deliver(state.streams[slot(current(device))]); }
