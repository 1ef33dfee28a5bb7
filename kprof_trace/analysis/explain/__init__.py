"""Why a job is slow: one graph of what waited for what, its critical path, and replays of it with changes.

Each part gives a `Piece` of the graph, on any worker. `assembly` joins those, and `explanation` asks the questions.
"""
