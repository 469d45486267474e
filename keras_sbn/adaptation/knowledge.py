"""What a `ContextModel` knows beside its weights."""

import numpy as np

from keras_sbn.adaptation.forward_pass import Passes
from keras_sbn.adaptation.reference import Reference
from keras_sbn.contexts.table import Table


class Knowledge:
    """What `fit` leaves for `adapt`.

    Attributes:
        by_context: By SBN layer, whether it was trained with statistics for each context.
    """

    def __init__(self, table: Table) -> None:
        self.table, self.passes = table, Passes(table.network, table.contexts)
        self.by_context = np.zeros(len(self.passes.layers), bool)
        self.reference: Reference | None = None
