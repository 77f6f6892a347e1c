"""Text generation for T5 and BART, on the same capture, backends and runtime as `optimize`."""

from blade_opt.generation.products import offer_thin_products

offer_thin_products()
