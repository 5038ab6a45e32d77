"""Conversion between open_clip's models and transformers' CLIPModel and SiglipModel."""
