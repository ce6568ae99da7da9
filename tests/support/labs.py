"""Short ways to the parts of a lab, which programs do not need and tests do."""

from llama_bisect.commands.work import Work
from llama_bisect.observations import Job


def tree_of(lab, revision):
    return lab.resources.provider.tree(Job(lab.resources.source.resolve(revision)))


def library_of(lab, revision, level, **use):
    return lab.resources.provider.builder().build(tree_of(lab, revision), level, **use).library


def converted_by(lab, revision):
    return lab.resources.model.convert(tree_of(lab, revision)).path


def expected(lab, cases):
    return lab.resources.expected(lab.resources.complete(cases))


def probe(lab, revision, cases=()):
    work = Work(lab.resources)
    job = Job(lab.resources.source.resolve(revision), work.cases(cases))
    return work.without_search([job]).observe(job)
