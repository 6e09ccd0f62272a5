// Asks plugin.py. Addresses are relative, which is all that --path_prefix needs.
// A page that stands in one file has embedded.js in this module's place.

export const IS_FILE = false;

export class Refusal extends Error {}

export async function request(route, query = []) {
  let response;
  try {
    response = await fetch(`./${route}?${new URLSearchParams(query)}`);
  } catch {
    throw new Error("TensorBoard does not answer. Start it again, then press Retry.");
  }
  if (response.status === 400) throw new Refusal(await response.text());
  if (!response.ok) {
    throw new Error(`TensorBoard answered with status ${response.status}. Its terminal shows the reason.`);
  }
  return response;
}
