//! Runs `docs/getting-started/late-flight.md`: its files are written, its commands run, and what it shows must be printed.

use crate::support::TestProject;

#[test]
fn the_late_flight_is_lost_found_and_repaired() {
    let (project, page) = (
        TestProject::new(&[]),
        include_str!("../../docs/getting-started/late-flight.md"),
    );
    let (mut printed, mut commands) = (String::new(), 0);
    let parts: Vec<_> = page.split("```").collect();
    for pair in parts.chunks_exact(2) {
        let (prose, (language, block)) = (pair[0], pair[1].split_once('\n').unwrap());
        match language {
            "sh" => {
                printed.clear();
                for line in block.lines() {
                    let (command, comment) = line.split_once('#').unwrap_or((line, ""));
                    // Words, but for one argument in double quotes.
                    let args = command
                        .split('"')
                        .enumerate()
                        .flat_map(|(at, part)| match at % 2 {
                            0 => part.split_whitespace().collect(),
                            _ => vec![part],
                        });
                    let ran = project
                        .run(&args.skip(1).collect::<Vec<_>>())
                        .exits(comment.contains("exits with 1").into());
                    printed += &(ran.stdout + &ran.stderr);
                    commands += 1;
                }
            }
            "text" => {
                for line in block.lines() {
                    let shown = line.trim().trim_end_matches("...");
                    assert!(printed.contains(shown), "no `{shown}` in:\n{printed}");
                }
            }
            // The sentence before a file ends with its name.
            _ => project.write(prose.rsplit('`').nth(1).unwrap(), block),
        }
    }
    assert!(commands >= 8);
}
