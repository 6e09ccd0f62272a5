import sys

from . import needs

needs.require()

from .check import main  # noqa: E402

sys.exit(main())
