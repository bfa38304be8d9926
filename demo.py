#!/usr/bin/env python3
"""Draw what a model finds: python demo.py --config-file FILE --input IMAGE... --output DIR"""

from mcsam_d2.cli.demo import main

if __name__ == "__main__":
    main()
