"""Weight quantization, and the calibration that guides it."""
