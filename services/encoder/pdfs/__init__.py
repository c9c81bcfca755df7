"""PDFs: their files, and the child processes that read and draw their pages."""
