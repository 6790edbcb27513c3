"""What each operation computes: its operands, reference, tolerance and FLOP count."""
