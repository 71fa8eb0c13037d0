"""The ways in which an engineer might say a thing, as regular expressions."""

SEES = r"mask|\bsees?\b|\bsaw\b|\bseen\b|attend|visible|causal|\bkeys?\b|window"
POSITION = r"position|rotated (at|as|by|for)"
STORE = r"cache|slot|\bpages?\b|\bring\b|\bkeys?\b|\bvalues? (of|from|at|for)|\bV\b"
STALE = r"stale|left ?over|unwritten|(not|never) (been )?(writ|stor|updat|comput)|garbage"
FOREIGN = rf"{STALE}|uninitiali[sz]ed|unknown|foreign|(an)?other (request|sequence)|no token"
MISPLACED = (
    r"wrong (cache )?(slot|page|row|token|place)|overwr|another (token|slot|page)|other tokens"
    r"|in place of|instead of|swapped|exchanged|mixed up|those of|belong|same (slot|page)|twice"
)
FUTURE = r"future|later (token|key|position)|\bnext\b|ahead|after (it|them)|following|beyond"
NO_OFFSET = (
    r"offset|top.left|(within|in|of) (the|its|their|each) chunk|restart"
    r"|only (the first|(keys?|tokens?|positions?) 0)"
)
DROPPED = r"miss|skip|drop|ignor|left out|leaves? out|omit|exclud|without|not (see|attend|read)"
TAIL_DROPPED = rf"tail|multiple of|({DROPPED}).*(last|newest|latest|recent)|only .*(first|0 to)"
ONE_TOO_MANY = r"off.by.one|\+ ?1\b|\b(one|1) (\w+ )?(too|ahead|late|more|high)|by (1|one)\b"
RESTART = r"restart|start(s|ed|ing)? (again|over|from 0|at 0)|reset|offset|\bfrom 0|positions? 0"
STUCK = r"stuck|same|constant|advanc|frozen|fixed|stays?|increment|\ball\b|repeat"
UNROTATED = r"unrotated|(before|without|not) (\w+ )?(rope|rotat)|position 0"
SUM = r"input|inner|\bsum|dot product|reduction|terms"
ZERO = r"\bzero|not (computed|written)|never (computed|written)"
LAYOUT = r"transpos|reshap|layout|stride|\[heads|heads?.(first|major)|axes"
ADDED = r"not (been )?(cleared|zeroed|reset)|uncleared|accumulat|added|\badds\b|\bplus\b|on top of"
EARLIER = r"clear|zeroed|reset|buffer|previous|earlier|stale|layers?[. ]\d"
OVERFLOW = r"overflow|65,?504|exceeds? .*range|too large for|out of .*range"
ROPE = r"rotat|\brope\b|rotary"


def both(first: str, second: str) -> str:
    return f"(?=.*(?:{first}))(?=.*(?:{second}))"
