"""Images, labels, models and the files that the library reads and writes."""
