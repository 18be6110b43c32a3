"""Data and state on one device, many, or several hosts. JAX's own sharding does the work."""

from functrain.devices._batches import prefetch, split_batch
from functrain.devices._cluster import join_cluster, on_first_process
from functrain.devices._mesh import make_mesh, replicate, shard
from functrain.devices._put import put

__all__ = [
    "join_cluster",
    "make_mesh",
    "on_first_process",
    "prefetch",
    "put",
    "replicate",
    "shard",
    "split_batch",
]
