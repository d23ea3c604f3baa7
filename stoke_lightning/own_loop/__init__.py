"""The original Stoke's interface for a loop of your own, on the strategies, the step and the checkpoints."""
