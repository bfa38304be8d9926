"""Mask2Former: the pixel decoder, learned or proposed queries, their losses and post-processing."""
