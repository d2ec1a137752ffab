"""What loops need: work moved out of them, lists updated in place, and counters kept on the host."""
