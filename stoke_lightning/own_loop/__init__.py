"""The original Stoke's interface for your own training loop, built on the strategies that the Trainer uses."""
