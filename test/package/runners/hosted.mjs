export { fakeDevice as default } from 'tensoryard/testing';
