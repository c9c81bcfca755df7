"""Foveal's own Chat and Search services, over gRPC."""
