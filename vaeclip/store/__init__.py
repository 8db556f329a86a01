"""Output folders: manifests, the shard plan and Parquet parts."""
