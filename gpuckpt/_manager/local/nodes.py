"""Which ranks share a local folder. Those are a node, and its first rank looks after the folder."""

from ..ranks import ranks_of
from .folder import LocalFolder


class Nodes:
    """Every rank makes one at the same call."""

    def __init__(self, folder: LocalFolder, group: object) -> None:
        self.folder, self.group, self.ranks = folder, group, ranks_of(group)

        def number(places: list[str]) -> list[int]:
            numbers: dict[str, int] = {}
            return [numbers.setdefault(place, len(numbers)) for place in places]

        self.of_ranks = self.ranks.reduce(folder.node, number)
        self.neighbours = {
            k for k, node in enumerate(self.of_ranks) if node == self.of_ranks[self.ranks.rank]
        }
        """The ranks of this one's node."""
        self.is_leader = self.ranks.rank == min(self.neighbours)
        self.are_many = any(self.of_ranks)
