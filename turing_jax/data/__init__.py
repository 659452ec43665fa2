"""Sources as uint8 NHWC arrays; splits; augmentation."""
