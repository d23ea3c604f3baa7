"""Samplers and batching for users, and the cursors that let a run resume in the middle of an epoch."""

from stoke_lightning.data.batching import bucketed_batch
from stoke_lightning.data.bucketed import BucketedDistributedSampler
from stoke_lightning.data.shuffling import BufferedShuffleDataset
from stoke_lightning.data.synthetic import SampleGenerator

__all__ = ["BucketedDistributedSampler", "BufferedShuffleDataset", "SampleGenerator", "bucketed_batch"]
