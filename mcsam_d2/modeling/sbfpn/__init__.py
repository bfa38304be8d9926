"""SBFPN: the scalable bi-directional attention pyramid."""
