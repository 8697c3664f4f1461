"""From a picture in a message to the encoder's tiles, and the tokens that stand for them."""
