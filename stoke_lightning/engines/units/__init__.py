"""What both FSDPs and ZeRO stage 3 share: a rank holds a shard of each weight, and gathers one unit at a time.

The engine's library never sees the user's module. It shards a `FlatParam` for each unit, and the user's parameters
become sharded tensors on this rank's part of that. So names, classes, ties, `zero_grad` and `requires_grad` work as on
a plain module, and nothing of the library is left behind.
"""
