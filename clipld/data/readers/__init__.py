"""One reader per source format. Readers produce the `RecordBlock`s that indexing.py consumes."""
