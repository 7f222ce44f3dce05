"""Trains the sample pipeline and its two LoRAs from drawn shapes."""
