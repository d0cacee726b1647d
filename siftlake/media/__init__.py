"""Decoding of images, videos and masks, conversion to 8 bits, preprocessing, and image measurements."""
