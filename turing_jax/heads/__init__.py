"""What is fitted on a backbone, and running it over batches to fit or to judge."""
