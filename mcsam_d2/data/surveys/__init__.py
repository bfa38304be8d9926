"""A survey is a raster with polygons from a GIS, and the ground on which they are complete. No torch."""
