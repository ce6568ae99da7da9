"""Put all runs of a search on one scale, so that a plot shows the revisions and not the machine."""

from collections import defaultdict

from llama_bisect.engine.contrast import Reckoning
from llama_bisect.engine.gauges import Number
from llama_bisect.engine.sampler import Sampler


def without_drift(sampler: Sampler, gauge: Number, first: str) -> dict[str, list[float]]:
    """Each run's number as it would have been, had its partner run been a typical one."""
    links = {}
    for (one, other), pairs in sampler.pairs.items():
        if (link := Reckoning(gauge, pairs, 0)).values:
            links[one, other] = link
    links = dict(sorted(links.items(), key=lambda item: -len(item[1].values)))
    own = [value for seen in sampler.runs[first] if (value := gauge.value(seen)) is not None]
    typical = {first: gauge.middle(own)} if own else {}
    while frontier := [ends for ends in links if (ends[0] in typical) != (ends[1] in typical)]:
        one, other = frontier[0]
        if one in typical:
            typical[other] = gauge.moved(typical[one], links[one, other].size)
        else:
            typical[one] = gauge.moved(typical[other], -links[one, other].size)

    samples = defaultdict(list)
    for (one, other), link in links.items():
        for difference in link.differences if one in typical else ():
            samples[other].append(gauge.moved(typical[one], difference))
            samples[one].append(gauge.moved(typical[other], -difference))
    return samples
