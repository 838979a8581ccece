"""From a location (folder, archive, bucket, web address or repository) to files that are ready to commit."""
