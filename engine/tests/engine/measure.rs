use std::collections::HashSet;

use tokscope_engine::Kernels;
use tokscope_engine::measure::KernelCase;

#[test]
fn every_case_gives_the_portable_kernels_output_on_every_set_and_every_run() {
    let cases = KernelCase::all();
    assert_eq!(cases.iter().map(KernelCase::name).collect::<HashSet<_>>().len(), cases.len());
    for case in cases {
        let expected = case.prepare("scalar".parse().unwrap()).run(1).to_vec();
        let size = expected.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!(size.is_normal(), "{}", case.name());
        for kernels in Kernels::available() {
            let found = case.prepare(kernels).run(3).to_vec();
            let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * size;
            assert_eq!(found.len(), expected.len());
            assert!(found.iter().zip(&expected).all(close), "{kernels:?} {}", case.name());
        }
    }
}
