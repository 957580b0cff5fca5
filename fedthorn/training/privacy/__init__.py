"""What a client does to protect its update: DP-SGD, clipping, noise and compression."""
