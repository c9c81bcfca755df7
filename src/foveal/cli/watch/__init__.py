"""`foveal watch`: one question, asked again and again of a camera, a stream or a file."""
