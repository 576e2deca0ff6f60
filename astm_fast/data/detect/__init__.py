"""Every guess about what files leave open: the axes, the layout, the third channel and the unit of time.

`decide` makes them from a sample of a data set. The `Reading` goes into the store and the run, and settles
the same doubts for each file, in training and in prediction. It never overrules what a file states, or what
its values show beyond doubt; only the user's options do that.
"""

from astm_fast.data.detect.axes import check_people_axis
from astm_fast.data.detect.decisions import arrange, decide
from astm_fast.data.detect.hints import AmbiguousError, Hints, Reading
from astm_fast.data.detect.skeleton import layout_for_names, misplaced_joint

__all__ = [
    "AmbiguousError",
    "Hints",
    "Reading",
    "arrange",
    "check_people_axis",
    "decide",
    "layout_for_names",
    "misplaced_joint",
]
