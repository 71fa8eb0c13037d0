// Up to four heads of one token attend to their split's pages, with a running softmax. A thread
// scores one token of a page, and then sums some channels.

const QUERIES = 0u;
const PARTIALS = 1u;

const SHARING = HEADS / KV_HEADS;
const BUNDLES = (SHARING + 3u) / 4u;
const SHARE = (VALUE_DIM + PAGE - 1u) / PAGE;

// Each vector has the four heads.
var<workgroup> queries: array<vec4<f32>, KEY_DIM>;
var<workgroup> scores: array<vec4<f32>, PAGE>;
var<workgroup> shares: array<vec4<f32>, PAGE>;

fn channels_in(word: u32) -> vec2<f32> {
    if PER_WORD == 1u {
        return vec2(bitcast<f32>(word), 0.0);
    }
    return unpack2x16float(word);
}

// The queries from channel `first` on, times `dim` stored channels.
fn product(first: u32, dim: u32, start: u32, stride: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    for (var channel = 0u; channel < dim; channel += PER_WORD) {
        let stored = channels_in(cache[start + channel / PER_WORD * stride]);
        sum = fma(queries[first + channel], stored.xxxx, sum);
        if PER_WORD == 2u && channel + 1u < dim {
            sum = fma(queries[first + channel + 1u], stored.yyyy, sum);
        }
    }
    return sum;
}

fn exponentials(x: vec4<f32>) -> vec4<f32> {
    return vec4(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
}

@compute @workgroup_size(PAGE)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let split = id.x;
    let row = id.y;
    let slot = slot_of(row);
    if split >= splits_of(slot) {
        return;
    }
    let kv_head = id.z / BUNDLES;
    // A bundle of under four repeats its last head.
    let heads = kv_head * SHARING + min(id.z % BUNDLES * 4u + vec4(0u, 1u, 2u, 3u), vec4(SHARING - 1u));
    for (var channel = thread; channel < KEY_DIM; channel += PAGE) {
        let at = region(QUERIES) + (row * HEADS + heads) * KEY_DIM + channel;
        queries[channel] = vec4(arena[at.x], arena[at.y], arena[at.z], arena[at.w]);
    }
    workgroupBarrier();

    var largest = vec4(LOWEST);
    var total = vec4(0.0);
    var sums: array<vec4<f32>, SHARE>;
    for (var page = first_seen(slot) / PAGE + split; page <= slot / PAGE; page += SPLITS) {
        // Other slots are never read: they may hold anything.
        let start = max(first_seen(slot), page * PAGE) - page * PAGE;
        let end = min(slot + 1u - page * PAGE, PAGE);
        let keys = keys_at(row, page, kv_head);
        let values = keys + PAGE * KEY_WORDS;
        if thread >= start && thread < end {
            let latent = product(0u, LATENT_DIM, values + thread * VALUE_WORDS, 1u);
            let score = (latent + product(LATENT_DIM, OWN_KEY_DIM, keys + thread, PAGE)) * SCALE;
            scores[thread] = vec4(
                soft_cap(score.x, SCORE_CAP),
                soft_cap(score.y, SCORE_CAP),
                soft_cap(score.z, SCORE_CAP),
                soft_cap(score.w, SCORE_CAP),
            );
        }
        workgroupBarrier();
        let before = largest;
        for (var token = start; token < end; token++) {
            largest = max(largest, scores[token]);
        }
        shares[thread] = exponentials(scores[thread] - largest);
        workgroupBarrier();

        var page_total = vec4(0.0);
        var page_sums = array<vec4<f32>, SHARE>();
        for (var token = start; token < end; token++) {
            let share = shares[token];
            page_total += share;
            for (var part = 0u; part < SHARE; part++) {
                let channel = min(part * PAGE + thread, VALUE_DIM - 1u);
                let stored = channels_in(cache[values + token * VALUE_WORDS + channel / PER_WORD]);
                let value = select(stored.x, stored.y, channel % PER_WORD == 1u);
                page_sums[part] = fma(share, vec4(value), page_sums[part]);
            }
        }
        let rescale = exponentials(before - largest);
        total = fma(total, rescale, page_total);
        for (var part = 0u; part < SHARE; part++) {
            sums[part] = fma(sums[part], rescale, page_sums[part]);
        }
    }

    for (var head = 0u; head < 4u; head++) {
        let partial = region(PARTIALS) + ((row * HEADS + heads[head]) * SPLITS + split) * PARTIAL;
        for (var part = 0u; part < SHARE; part++) {
            if part * PAGE + thread < VALUE_DIM {
                arena[partial + part * PAGE + thread] = sums[part][head];
            }
        }
        if thread == 0u {
            arena[partial + VALUE_DIM] = largest[head];
            arena[partial + VALUE_DIM + 1u] = total[head];
        }
    }
}
