PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH_READY := .venv/.bench-ready
OFFLINE := build/offline
XLA_ENV := .venv-xla
CLUSTER_ENV := .venv-cluster
FINETUNE_ENV := .venv-finetune
PROJECTS_ENV := .venv-projects
SERVERS := build/cluster

.PHONY: setup horovod demo test check lint docs bench bench-callbacks bench-shares bench-checkpoints wheels test-gpu bench-gpu
.PHONY: bench-scaling bench-mesh test-compile test-mesh test-slow test-sharding test-device test-torch setup-xla test-xla test-cluster test-finetune test-projects test-install

setup: $(READY)

# torch goes first, so that nothing else pulls in another version of it.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt torch
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt -e ".[dev]"
	touch $@

# Builds it the first time, in a few minutes. The wheel is cached.
horovod: $(READY)
	$(BIN)/python -m stoke_lightning.build_horovod $(HOROVOD_ARGS)

demo: $(READY)
	$(BIN)/python examples/digits.py

# A worker that has run out takes over the other's tests, since those that start whole jobs lie side by side.
test: horovod
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# A few minutes' worth of `make test`, with no need for Horovod's build.
QUICK := tests/test_suite.py tests/optim/test_step.py::test_overflow_on_one_rank_skips_the_step_on_all \
	tests/strategies/test_oracle.py::test_adamw_with_its_default_eps \
	tests/strategies/test_oracle.py::test_synchronised_batchnorm \
	tests/checkpoint/test_exact_resume.py::test_stopped_twice_within_an_epoch \
	tests/checkpoint/test_neutral_file.py::test_a_resumed_run_ends_bit_for_bit_as_the_uninterrupted_one \
	tests/checkpoint/test_neutral_file.py::test_each_strategy_writes_back_exactly_what_it_has_read \
	tests/trainer/test_lockstep.py tests/trainer/test_logs.py tests/callbacks/test_hooks.py \
	tests/sharding/test_users_code.py::test_as_in_one_process \
	tests/own_loop/test_training.py::test_every_choice_of_flags

check: lint
	$(BIN)/pytest -n 2 --dist worksteal -k "not horovod" $(QUICK) $(ARGS)

# torch-xla needs an older torch than .venv has. conda-forge's CPU build of it is a small download, and pip's is not.
$(XLA_ENV)/.ready: pyproject.toml constraints.txt
	@test -x $(XLA_ENV)/bin/pip || command -v micromamba >/dev/null || { \
		echo "This needs micromamba. Or use an environment of your own: make test-xla XLA_PYTHON=... (CONTRIBUTING.md)"; \
		exit 1; }
	test -x $(XLA_ENV)/bin/pip || micromamba create -y -q --no-pyc -p "$(CURDIR)/$(XLA_ENV)" \
		--override-channels -c conda-forge python=3.12 "pytorch=2.9.*=cpu_generic*" numpy pip
	grep -v '^torch==' constraints.txt > $(XLA_ENV)/constraints.txt
	$(XLA_ENV)/bin/pip install -q --no-compile -c $(XLA_ENV)/constraints.txt -e ".[xla,demo]" psutil pytest pytest-timeout
	touch $@

setup-xla: $(XLA_ENV)/.ready

# It is also the oldest torch that the package allows, so a few of the main tests follow.
ON_OLDEST_TORCH := \
	$(foreach name,single ddp oss_sddp fsdp fairscale_fsdp, \
		"tests/strategies/test_oracle.py::test_every_pair[stoke_$(name)-stoke_apex_o2-adamw-clip]") \
	$(foreach name,oss_sddp fsdp,$(foreach format,file folder, \
		"tests/checkpoint/test_neutral_file.py::test_each_strategy_writes_back_exactly_what_it_has_read[stoke_$(name)-$(format)]")) \
	"tests/strategies/test_oracle.py::test_on_other_world_sizes[1-stoke_fsdp-None-sgd]" \
	"tests/own_loop/test_habits.py::test_a_loss_that_leads_through_another_objects_model[fsdp]" \
	tests/strategies/test_host_memory.py

# The variables keep torch-xla from asking a cloud's metadata server. It links to libpython, which it does not find alone.
test-xla: $(if $(XLA_PYTHON),,setup-xla)
	TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v4-8 PJRT_DEVICE=CPU \
	$(or $(XLA_PYTHON),LD_LIBRARY_PATH="$(CURDIR)/$(XLA_ENV)/lib" $(XLA_ENV)/bin/python) \
		-m pytest -p tests.xla.early --all-variants tests/xla $(ON_OLDEST_TORCH) $(ARGS)

# conda-forge's SLURM cannot use munge. Debian's is unpacked and not installed, so that the system gets no service.
$(SERVERS)/.ready:
	@command -v micromamba >/dev/null || { echo "This needs micromamba (CONTRIBUTING.md)."; exit 1; }
	rm -rf $(SERVERS) && mkdir -p $(SERVERS)/debian
	micromamba create -y -q -p "$(CURDIR)/$(SERVERS)/conda" --override-channels -c conda-forge seaweedfs openmpi
	apt-cache show slurmd >/dev/null 2>&1 || apt-get update -qq
	cd $(SERVERS)/debian && apt-get download -qq slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 \
		libhwloc15 liblua5.1-0 && for package in *.deb; do dpkg -x $$package . && rm $$package || exit 1; done
	touch $@

# Makes an environment that adds to the packages of .venv, and leaves them as they are.
define on_top_of_venv
	$(BIN)/python -m venv --without-pip $(1)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
endef

# s3fs and datasets each pin fsspec. mpi4py lies apart, since every Trainer that can import it starts MPI.
$(CLUSTER_ENV)/.ready: $(READY)
	$(call on_top_of_venv,$(CLUSTER_ENV))
	$(CLUSTER_ENV)/bin/python -m pip install -q $(PIP_ARGS) -c constraints.txt s3fs datasets
	$(CLUSTER_ENV)/bin/python -m pip install -q $(PIP_ARGS) --upgrade --target $(CLUSTER_ENV)/mpi mpi4py
	touch $@

# The tests start and stop the servers. srun and torch's store listen on every interface, so loopback is the only one.
# With 127.0.0.1 as its only address, glibc would tell SLURM that the machine has no IPv4.
test-cluster: $(SERVERS)/.ready $(CLUSTER_ENV)/.ready
	unshare --net --uts sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && exec "$$@"' sh \
		$(CLUSTER_ENV)/bin/python -m pytest --all-variants tests/cluster $(ARGS)

# transformers and peft import these two if they can, which would slow every other test's start.
$(FINETUNE_ENV)/.ready: $(READY)
	$(call on_top_of_venv,$(FINETUNE_ENV))
	$(FINETUNE_ENV)/bin/python -m pip install -q $(PIP_ARGS) -c constraints.txt bitsandbytes torchao
	touch $@

test-finetune: $(FINETUNE_ENV)/.ready
	$(FINETUNE_ENV)/bin/python -m pytest -n 2 --dist worksteal --all-variants tests/finetune $(ARGS)

# lightly needs torchvision, of which conda-forge has a small CPU build that fits its torch.
$(PROJECTS_ENV)/.ready: pyproject.toml constraints.txt
	@command -v micromamba >/dev/null || { echo "This needs micromamba (CONTRIBUTING.md)."; exit 1; }
	test -x $(PROJECTS_ENV)/bin/pip || micromamba create -y -q --no-pyc -p "$(CURDIR)/$(PROJECTS_ENV)" \
		--override-channels -c conda-forge python=3.12 "pytorch=2.13.*=cpu_generic*" torchvision pip
	$(PROJECTS_ENV)/bin/pip install -q --no-compile -c constraints.txt -e . lightly darts psutil pytest pytest-timeout
	touch $@

test-projects: $(PROJECTS_ENV)/.ready
	$(PROJECTS_ENV)/bin/python -m pytest --all-variants tests/projects $(ARGS)

test-slow: horovod
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

test-sharding: horovod
	$(BIN)/pytest -n 2 --all-variants tests/sharding $(ARGS)

# With an empty cache, inductor takes longer than a rank is usually given.
test-compile: horovod
	RANK_TIMEOUT=280 $(BIN)/pytest --all-variants -m "" tests/compile $(ARGS)

test-mesh: $(READY)
	$(BIN)/pytest --all-variants tests/mesh $(ARGS)

test-device: $(READY)
	SIMULATED_DEVICE=1 $(BIN)/pytest -n 2 tests/gpu --require-gpu $(ARGS)

# `make test-torch TORCH=2.11` runs the core tests and those of `test-device` on that torch, in an environment of its own.
TORCH_ENV = .venv-torch-$(or $(TORCH),$(error Name a version, as in TORCH=2.11))
CORE := tests/sharding tests/optim/test_step.py tests/own_loop/test_habits.py \
	tests/checkpoint/test_neutral_file.py::test_each_strategy_writes_back_exactly_what_it_has_read \
	$(addprefix tests/strategies/test_,oracle.py::test_every_pair units.py autocast_weights.py evaluation_weights.py host_memory.py)

.venv-torch-%/.ready: pyproject.toml constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	sed 's/^torch==.*/torch==$*.*/' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install -q --no-compile $(PIP_ARGS) -c $(@D)/constraints.txt -e ".[dev]"
	touch $@

test-torch:
	$(MAKE) $(TORCH_ENV)/.ready
	$(TORCH_ENV)/bin/pytest -n 2 -k "not horovod" $(CORE) $(ARGS)
	SIMULATED_DEVICE=1 $(TORCH_ENV)/bin/pytest -n 2 tests/gpu --require-gpu $(ARGS)

test-install:
	PYTHON=$(PYTHON) tools/check_install.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Writes build/site. A broken link or anchor fails the build.
docs: $(READY)
	$(BIN)/mkdocs build --strict

$(BENCH_READY): $(READY)
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt -e ".[bench]"
	touch $@

bench: horovod $(BENCH_READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-callbacks: $(READY)
	$(BIN)/python benchmarks/callbacks.py $(ARGS)

bench-shares: horovod
	$(BIN)/python benchmarks/shares.py $(ARGS)

bench-scaling: $(READY)
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-mesh: $(READY)
	$(BIN)/python benchmarks/mesh.py $(ARGS)

bench-checkpoints: $(READY)
	$(BIN)/python benchmarks/checkpoints.py $(ARGS)

# For a GPU machine with no network. Run this one elsewhere, and copy the clone with build/wheels.
wheels: $(BENCH_READY)
	rm -rf build/wheels
	$(BIN)/python tools/wheels.py build/wheels $(ARGS)

# These use $(PYTHON) with the torch that it has, and leave its packages as they are.
$(OFFLINE): $(wildcard build/wheels/*.whl)
	rm -rf $@ && mkdir -p $@
	$(if $^,$(PYTHON) tools/install_wheels.py build/wheels $@ || { rm -rf $@; exit 1; })

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/$(OFFLINE)$(if $(PYTHONPATH),:$(PYTHONPATH))

test-gpu: $(OFFLINE)
	$(PYTHON) -m pytest tests/gpu --require-gpu $(ARGS)

bench-gpu: $(OFFLINE)
	$(PYTHON) benchmarks/compare.py --accelerator cuda $(ARGS)
