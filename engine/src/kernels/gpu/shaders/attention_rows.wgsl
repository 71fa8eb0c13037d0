// The row operations before and after `attention.wgsl`.

// One word of a head that starts at `head` and has `dim` channels.
fn stored_word(head: u32, dim: u32, word: u32) -> u32 {
    if PER_WORD == 1u {
        return bitcast<u32>(arena[head + word]);
    }
    let second = min(2u * word + 1u, dim - 1u);
    return half_bits(arena[head + 2u * word]) | (half_bits(arena[head + second]) << 16u);
}

fn store(keys: u32, values: u32) {
    let slot = slot_of(row);
    let token = slot % PAGE;
    for (var index = first; index < KV_HEADS * (KEY_WORDS + VALUE_WORDS); index += stride) {
        let head = index / (KEY_WORDS + VALUE_WORDS);
        let word = index % (KEY_WORDS + VALUE_WORDS);
        let start = keys_at(row, slot / PAGE, head);
        if word < KEY_WORDS {
            cache[start + word * PAGE + token] = stored_word(keys + head * KEY_DIM + LATENT_DIM, OWN_KEY_DIM, word);
        } else {
            let at = start + PAGE * KEY_WORDS + token * VALUE_WORDS + word - KEY_WORDS;
            cache[at] = stored_word(values + head * VALUE_DIM, VALUE_DIM, word - KEY_WORDS);
        }
    }
}

fn merge(partials: u32, output: u32) {
    let splits = splits_of(slot_of(row));
    for (var channel = first; channel < HEADS * VALUE_DIM; channel += stride) {
        let start = partials + channel / VALUE_DIM * SPLITS * PARTIAL;
        let end = start + splits * PARTIAL;
        var largest = LOWEST;
        for (var partial = start; partial < end; partial += PARTIAL) {
            largest = max(largest, arena[partial + VALUE_DIM]);
        }
        var sum = 0.0;
        var total = 0.0;
        for (var partial = start; partial < end; partial += PARTIAL) {
            let factor = exponential(arena[partial + VALUE_DIM] - largest);
            sum = fma(arena[partial + channel % VALUE_DIM], factor, sum);
            total = fma(arena[partial + VALUE_DIM + 1u], factor, total);
        }
        arena[output + channel] = sum / total;
    }
}
