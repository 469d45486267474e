"""The weak and strong views that AdaMatch trains on."""
