"""The weak and strong views of images that AdaMatch trains on."""
