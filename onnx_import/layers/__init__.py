"""The nodes that own weights, as torch layers: finding them, their classes, their places in the module, saving them."""
