//! Runs a request to its end.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use tokscope_bindings::{Error, Progress};

use crate::arguments::required;
use crate::hooks;
use crate::model::Model;
use crate::output::{Completion, Token};
use crate::planted::panic_if_planted;
use crate::request::Request;
use crate::status::{Status, guard_into};

/// Gets each token, on the thread that called tokscope_generate. Anything but 0 cancels the run.
pub type OnToken =
    Option<unsafe extern "C" fn(token: *const Token, user_data: *mut c_void) -> c_int>;

/// Runs a request, and returns when it has ended. `on_token` and `user_data` may be NULL. A cancelled
/// run succeeds, with the tokens that it had given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_generate(
    model: Option<&Model>,
    request: Option<&Request>,
    on_token: OnToken,
    user_data: *mut c_void,
    result: Option<&mut MaybeUninit<*mut Completion>>,
) -> Status {
    guard_into(result, || {
        let llm = &required("model", model)?.0;
        let request = required("request", request)?;
        let listeners = request.listeners.lock().clone();
        let mut stream = llm.start(&request.parsed()?, hooks::combine(llm, listeners)?)?;

        let finished = Error::catch(|| {
            while !request.is_cancelled.load(Relaxed) {
                panic_if_planted();
                match (stream.poll()?, on_token) {
                    (Progress::Done(completion), _) => return Ok(Some(*completion)),
                    (Progress::Chunk(chunk), Some(callback)) => {
                        let token = Token::new(&chunk);
                        // SAFETY: the token outlives the call, and `user_data` is the caller's.
                        if unsafe { callback(&token.view, user_data) } != 0 {
                            break;
                        }
                    }
                    _ => {}
                }
            }
            Ok(None)
        });
        let completion = match finished {
            Ok(Some(completion)) => completion,
            Ok(None) => stream.cancel(),
            Err(error) => {
                // Unlike a drop, this waits for another thread's step, which may be calling a hook.
                stream.cancel();
                return Err(error);
            }
        };
        Ok(Completion::new(&completion).into_raw())
    })
}
