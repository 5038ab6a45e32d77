"""Loading, preparing, running and saving an open_clip model."""
