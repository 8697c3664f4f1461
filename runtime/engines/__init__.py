"""An engine runs a named graph on bound buffers. It is all that differs between back ends."""
