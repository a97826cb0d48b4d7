"""What XLA's CPU compiler needs, to run or compile a schedule as fast as it can."""
