"""The data pipeline: readers, the dataset index, sampling, decoding and transforms."""
