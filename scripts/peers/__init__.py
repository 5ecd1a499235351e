"""The parts of peer.py: the workloads, their tensors, the timing, and a file for each peer."""
