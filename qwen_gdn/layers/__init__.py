"""The forwards of the decoder's modules. Each class goes in front of a stock class."""
