"""How each library wraps a module, reduces its gradients and shards it. `base.Engine` is the interface."""
