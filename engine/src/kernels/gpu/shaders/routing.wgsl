// Row operations that choose and weigh experts.

// Each expert's merit, and then each group's, as integers in the same order.
var<workgroup> merits: array<i32, 2u * MOST_EXPERTS>;
var<workgroup> is_chosen: array<u32, MOST_EXPERTS>;

// A softmax is left to the caller, and keeps the order.
fn score(scoring: u32, output: f32) -> f32 {
    switch scoring {
        case SCORES_BY_SIGMOID: { return sigmoid(output); }
        case SCORES_BY_SQRT_SOFTPLUS: { return sqrt(softplus(output)); }
        default: { return output; }
    }
}

// Turns a float's bits into an integer of the same order, NaNs too, and back.
fn ordered(bits: i32) -> i32 {
    return bits ^ ((bits >> 31u) & 0x7fffffff);
}

// How many of `count` merits beat one of them. Of equal ones, the earlier wins.
fn rank_among(start: u32, count: u32, index: u32) -> u32 {
    let own = merits[start + index];
    var rank = 0u;
    for (var other = 0u; other < count; other++) {
        let merit = merits[start + other];
        rank += u32(merit > own || (merit == own && other < index));
    }
    return rank;
}

fn drop_worst_groups(experts: u32, scoring: u32, groups: u32, groups_used: u32) {
    let size = experts / groups;
    for (var group = thread; group < groups; group += THREADS) {
        var best = vec2(LOWEST);
        for (var expert = group * size; expert < (group + 1u) * size; expert++) {
            let merit = bitcast<f32>(ordered(merits[expert]));
            best = vec2(max(best.x, merit), max(best.y, min(best.x, merit)));
        }
        let merit = select(best.x + best.y, best.x, scoring == SCORES_BY_SOFTMAX);
        merits[MOST_EXPERTS + group] = ordered(bitcast<i32>(merit));
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        if rank_among(MOST_EXPERTS, groups, expert / size) >= groups_used {
            merits[expert] = -0x7fffffff;
        }
    }
    workgroupBarrier();
}

fn top_k(input: u32, output: u32, experts: u32, used: u32, scoring: u32, bias: u32, groups: u32, groups_used: u32) {
    for (var expert = thread; expert < experts; expert += THREADS) {
        let merit = score(scoring, arena[input + expert]) + parameter(bias + expert);
        merits[expert] = ordered(bitcast<i32>(merit));
    }
    workgroupBarrier();
    if groups_used < groups {
        drop_worst_groups(experts, scoring, groups, groups_used);
    }
    for (var expert = thread; expert < experts; expert += THREADS) {
        is_chosen[expert] = u32(rank_among(0u, experts, expert) < used);
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        if is_chosen[expert] == 1u {
            var place = 0u;
            for (var earlier = 0u; earlier < expert; earlier++) {
                place += is_chosen[earlier];
            }
            arena[output + place] = f32(expert);
        }
    }
}

struct Weighing {
    experts: u32,
    used: u32,
    scoring: u32,
    normalises: bool,
    epsilon: f32,
    scale: f32,
    // Each expert's own factor, among the parameters.
    scales: u32,
}

fn expert_weights(scores: u32, chosen: u32, output: u32, how: Weighing) {
    for (var choice = thread; choice < how.used; choice += THREADS) {
        let expert = expert_of(arena[chosen + choice], how.experts);
        var weight = score(how.scoring, arena[scores + expert]);
        var total = 1.0;
        if how.scoring == SCORES_BY_SOFTMAX {
            let count = select(how.experts, how.used, how.normalises);
            var largest = LOWEST;
            for (var index = 0u; index < count; index++) {
                largest = max(largest, arena[scores + rival(chosen, index, how)]);
            }
            total = 0.0;
            for (var index = 0u; index < count; index++) {
                total += exponential(arena[scores + rival(chosen, index, how)] - largest);
            }
            weight = exponential(weight - largest);
        } else if how.normalises {
            total = how.epsilon;
            for (var index = 0u; index < how.used; index++) {
                total += score(how.scoring, arena[scores + rival(chosen, index, how)]);
            }
        }
        arena[output + choice] = weight / total * how.scale * parameter(how.scales + expert);
    }
}

// One of the experts whose weights add up to 1: the chosen ones, or all.
fn rival(chosen: u32, index: u32, how: Weighing) -> u32 {
    if how.normalises {
        return expert_of(arena[chosen + index], how.experts);
    }
    return index;
}
