//! Cases whose result comes through `Stream::merge` or a `KvCache`.

use super::{Job, Scope};
use crate::case::recipe::{Keys, Recipe, Scores};
use crate::case::{Route, Settings, Strides};

const ROUTES: [(&str, Route); 8] = [
    ("merge-1", Route::Merged(1)),
    ("merge-2", Route::Merged(2)),
    ("merge-7", Route::Merged(7)),
    ("merge-32", Route::Merged(32)),
    ("cache-contiguous", Route::Cached(None)),
    ("cache-paged-1", Route::Cached(Some(1))),
    ("cache-paged-16", Route::Cached(Some(16))),
    ("cache-paged-21", Route::Cached(Some(21))),
];

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    let mut jobs = Vec::new();
    for (dtype, head_dim) in scope.variants() {
        // The last sequence has fewer keys than queries, so some of its rows see nothing.
        let aligned = Recipe {
            lengths: vec![(3, 70), (3, 33), (3, 1)],
            keys: Keys::Padded(2),
            scores: Scores::Peaked,
            ..Recipe::new(dtype, head_dim, 0, 0)
                .heads(4, 2)
                .settings(Settings::causal())
        };
        let odd = Recipe {
            head_dim_v: 151,
            strides: Strides::Arbitrary,
            scores: Scores::Rising(200.0),
            ..aligned.clone()
        };
        for (layout, recipe) in [("aligned", aligned), ("odd", odd)] {
            jobs.extend(ROUTES.map(|(name, route)| {
                let recipe = recipe.clone();
                Job::new(format!("{name}-{layout}-{dtype}"), move |rng| {
                    let mut case = recipe.build(rng);
                    case.staging_mut().route = route;
                    case
                })
            }));
        }
    }
    jobs
}
