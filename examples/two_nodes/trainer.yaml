# Goes after a config, under any of the three launchers.
trainer:
  num_nodes: 2
  devices: 1  # on each node
