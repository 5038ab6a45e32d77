"""Byte streams of remote shards: HTTP, `pipe:` commands and fsspec."""
